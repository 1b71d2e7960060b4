"""Every optimizer and scheduler in torch."""

import torch
from torch import optim
from torch.optim import lr_scheduler as schedulers

SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=5),
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 9),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.001, 0.01, 2),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.01, total_steps=9),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, "max", patience=1),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.StepLR(o, 1)], [4]
    ),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.LinearLR(o), schedulers.StepLR(o, 2)]
    ),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.001),
}
OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "SGD": lambda groups: optim.SGD(groups, lr=0.01, momentum=0.9),
    "fused Adam": lambda groups: optim.Adam(groups, amsgrad=True, fused=True),
    "tensor lr": lambda groups: optim.AdamW(groups, lr=torch.tensor(0.01)),
    **{
        name: getattr(optim, name)
        for name in [
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adam",
            "Adamax",
            "ASGD",
            "NAdam",
            "RAdam",
            "RMSprop",
            "Rprop",
            "SparseAdam",
        ]
    },
    "LBFGS": lambda groups: optim.LBFGS(groups[0]["params"], lr=0.1, max_iter=3),
}
if hasattr(optim, "Muon"):
    OPTIMIZERS["Muon"] = lambda groups: optim.Muon(groups[:1])


def two_groups(model):
    parameters = list(model.parameters())
    return [
        {"params": [p for p in parameters if p.ndim > 1]},
        {"params": [p for p in parameters if p.ndim == 1], "lr": 0.003, "name": "biases"},
    ]
