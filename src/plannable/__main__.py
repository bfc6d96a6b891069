from plannable.cli.main import main

main()
