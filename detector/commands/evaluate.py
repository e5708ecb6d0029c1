"""`rcnn eval`."""

import json
from argparse import Namespace
from dataclasses import asdict

from detector.commands import say, say_notes
from detector.data import read_split
from detector.devices import pick_device
from detector.evaluate import evaluate
from detector.model_file import load_model


def run(args: Namespace) -> None:
    """Print AP per class and the mean."""
    model = load_model(args.model, pick_device(args.device))
    dataset = read_split(args.data, args.split)
    say_notes(dataset)
    if unknown := [name for name in dataset.classes if name not in model.config.classes]:
        say(f"the model was not trained on these classes, which score 0: {', '.join(unknown)}")
    result = evaluate(model, dataset)
    print(json.dumps({"split": args.split, **asdict(result)}, indent=2) if args.json else result.table())
