"""Pick the rows whose tries last differed most: GRPOTrainer(..., curriculum=Frontier(len(rows)))."""


class Frontier:
    def __init__(self, rows):
        self.spread = [1.0] * rows

    def next_rows(self, count, generator):
        return generator.choices(range(len(self.spread)), weights=self.spread, k=count)

    def observe(self, groups):
        for group in groups:
            self.spread[group[0].row_number] = 0.05 + max(abs(episode.advantage) for episode in group)

    def state_dict(self):
        return {"spread": self.spread}

    def load_state_dict(self, state):
        self.spread = state["spread"]
