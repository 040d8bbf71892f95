"""Quality, on public data sets. From the checkout: python -m tools.studies TOOL ..."""

TOOLS = {
    "scoreboard": "every way of finding errors, on sets from several fields",
    "objects": "the same for false objects and for counts",
    "spot-checks": "how often a spot check's intervals hold, and how wide they are",
    "camvid": "train the CamVid networks and score every method",
    "calibration": "the error map, the label sets and the image score",
    "second-opinion": "the second opinion and the estimates",
    "foreground-dice": "how often the interval of the estimated foreground Dice holds",
    "other-fields": "the same on scans, defects and aerial images",
    "hippocampus": "train and score a 3D network",
    "audit": "find errors that were planted in masks",
    "adaptation": "what `adapt` gains, beside its baselines",
    "selection": "what `select` picks, and what labelling that gains",
    "regions": "how local and how wrong the listed regions are",
    "placement": "chosen dropout sites against the default ones",
    "distillation": "a distilled head against many samples",
    "draws": "kinds of draws, and stopping early",
    "precision": "how far bf16 and fp16 move the maps",
    "uci": "the regression figures of MC dropout",
    "nodes": "a run on two nodes that is killed and resumed",
}
