"""The decoding engine for the packed path. This is the host's loop: `scheduler` gives out slots, `runner` computes."""

from collections.abc import Sequence

import torch

from lean_trainer.sampling.drawing import StopStrings, check_prompts
from lean_trainer.sampling.engine.runner import Runner
from lean_trainer.sampling.engine.scheduler import Scheduler
from lean_trainer.sampling.protocol import Completion
from lean_trainer.sampling.turns import GATHERING_SECONDS, Dialogue, Request


class Engine:
    """Serves a dialogue from one cache. It reads no clock: what it does follows from the answers that it gets."""

    def __init__(self, runner: Runner, stop_strings: StopStrings | None = None) -> None:
        self.runner, self.stop_strings = runner, stop_strings
        self.scheduler = Scheduler(runner.shape, runner.rows_per_prompt)

    def run(self, requests: Sequence[Request], dialogue: Dialogue) -> list[Request]:
        """Until the dialogue is over, or nothing is left to run but requests that need another cache. Returns those."""
        scheduler, runner, gather = self.scheduler, self.runner, GATHERING_SECONDS
        deferred: list[Request] = []
        for request in requests:
            scheduler.add(request)
        while scheduler.waiting or scheduler.running or (dialogue.unanswered and not deferred):
            new_prompts, started = scheduler.refill()
            if new_prompts:
                runner.prefill(new_prompts)
            runner.start(started)
            lengths, finished = self.check_finished()
            for slot, completion in finished.items():
                sequence = scheduler.running[slot]
                scheduler.pause(sequence, completion.token_ids)
                dialogue.reply(sequence.episode, completion)
            if scheduler.running:
                answers = dialogue.answers(wait=False, gather=gather if finished else 0)
            elif scheduler.waiting or deferred:  # the last chance for paused sequences, before they are evicted
                answers = dialogue.answers(wait=False, gather=GATHERING_SECONDS)
            else:
                answers = dialogue.answers(wait=True, gather=gather)
            if dialogue.unanswered:  # the answers are slow, so from now on the others don't wait for them
                gather = 0
            deferred += self.resume(answers)
            # All or none: if they started one by one, a cache that is too small for them would never be replaced.
            if deferred and scheduler.can_start(deferred):
                for request in deferred:
                    scheduler.add(request)
                deferred = []
            elif scheduler.running and not (finished or answers):
                runner.decode(scheduler, lengths)
        return deferred

    def check_finished(self) -> tuple[list[int], dict[int, Completion]]:
        """Wait for the device. Returns every slot's length, and by slot the turns that have ended."""
        tokens, running, stops = self.runner.tokens, self.scheduler.running, self.stop_strings
        lengths, live = torch.stack([tokens.lengths, tokens.live]).tolist()
        finished = [slot for slot in running if not live[slot]]
        if stops:
            tails = tokens.newest(self.runner.kernels.steps_between_checks + stops.most_tokens)
            finished += [slot for slot in running if live[slot] and stops.are_in(tails[slot])]
            tokens.stop(finished)
        completions = tokens.completions(finished) if finished else []
        return lengths, dict(zip(finished, map(stops.cut, completions) if stops else completions, strict=True))

    def resume(self, answers: dict[int, Request | None]) -> list[Request]:
        """Start the turns that go on from what their slots hold. Returns the others, which must be computed whole."""
        check_prompts([request.prompt for request in answers.values() if request], self.runner.network.vocabulary)
        resumed, others = [], []
        for episode, request in answers.items():
            if request and (sequence := self.scheduler.resume(episode, request)):
                resumed.append(sequence)
            else:
                self.scheduler.release(episode)
                others += [request] if request else []
        self.runner.start(resumed)
        return others
