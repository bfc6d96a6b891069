"""A recipe for toy worlds: the default one with narrower networks, and without what no agent needs."""

import plannable

UNUSED = ("heads.trm=null", "heads.task=null", "heads.image_decoder=null", "fitting.judged_starts=0")
NARROW = (
    'model.predictor={"width": 64, "hidden": 128, "action_hidden": 64, "depth": 2}',
    "model.projector=64",
    "training.refine_batch=128",
    'heads.reach={"hidden": 96, "batch": 384}',
    'heads.prior={"width": 96, "batch": 256, "smoother": 48}',
    'heads.noise={"batch": 256, "transitions": 10000}',
    'heads.value={"hidden": 64, "batch": 256}',
    'heads.decoder={"batch": 256, "windows": [16, 96]}',
)


def light(steps, *settings, keeps=(), **options):
    """`keeps` has the beginnings of the settings to leave out."""
    own = (x for x in (*UNUSED, *NARROW) if not x.startswith(keeps))
    return plannable.TrainConfig(steps=steps, settings=(*own, *settings), **options)
