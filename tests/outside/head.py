"""A head that lives outside the package: it reads the logged state's first value."""

import torch

import plannable


class Height(plannable.Head):
    name = "height"

    class Settings(plannable.Trained):
        steps: float = 2.0
        learning_rate: float = 2e-2
        hidden: int = 32

    def __init__(self, settings, latent):
        super().__init__(settings, latent=latent)
        hidden = settings.hidden
        self.layers = torch.nn.Sequential(torch.nn.Linear(latent, hidden), torch.nn.SiLU(), torch.nn.Linear(hidden, 1))

    @classmethod
    def fit(cls, model, table, settings, fitting):
        if table.states is None:
            return None
        head = cls(settings, model.config.latent)
        fitting.train(Regression(head, table))
        return head

    def forward(self, summaries):
        return self.layers(summaries)[..., 0]


class Regression(plannable.Objective):
    def __init__(self, head, table):
        super().__init__()
        self.head, self.table = head, table

    def forward(self):
        rows = torch.randint(len(self.table), (256,))
        return {"height": (self.head(self.table.latents[rows]) - self.table.states[rows, 0]).square().mean()}
