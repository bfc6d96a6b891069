"""What every layer needs: errors, safe writes, devices and progress."""
