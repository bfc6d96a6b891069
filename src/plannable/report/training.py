"""How training went, on held-out episodes."""

from plannable.model.world_model import WorldModel
from plannable.report.page import BLUE, GREY, Section, new_plot, picture


def training_section(model: WorldModel) -> Section:
    curve, final = model.record["curve"], model.record["held_out"]
    steps = [point["step"] for point in curve]
    errors, straightness = new_plot(), new_plot()
    errors.semilogy(steps, [point["shuffled_error"] for point in curve], color=GREY, label="shuffled actions")
    errors.semilogy(steps, [point["error"] for point in curve], color=BLUE, label="true actions")
    errors.set(xlabel="training step", ylabel="error over “nothing changes”")
    errors.legend(frameon=False)
    straightness.plot(steps, [point["straightness"] for point in curve], color=BLUE)
    straightness.set(xlabel="training step", ylabel="cosine of successive velocities")
    return Section(
        "Training",
        f"On {final['episodes']} held-out episodes, the finished model's error after {final['chunks']} chunks is "
        f"{final['error']:.3f} of that of “nothing changes”, and {final['shuffled_error']:.2f} with shuffled actions.",
        [picture(errors, "Held-out prediction error"), picture(straightness, "Straightness of latent paths")],
    )
