"""ZB-V, the V-shaped zero-bubble schedule of Qi et al., 2024."""

from collections import Counter
from collections.abc import Iterator

from hetps._pipeline.actions import Action, B, F, StagePosition, W
from hetps._pipeline.schedule import Schedule

_WORK = {"f": F, "b": B, "w": W}


def _down_and_back(stages: int, chunks: int) -> list[int]:
    return [*range(stages), *reversed(range(stages))]


def _passes(at: StagePosition, p: int) -> Iterator[Action]:
    """A micro-batch goes down the stages and back, so stage 0 has the first part and the last.

    Capitals are a stage's first chunk, small letters its second. Each letter stands for that
    pass of the next micro-batch that has not had it, if there is one.

    stage 0   F F F f b w f b w  F B W f b w ...  B W B W
    stage 1   . F f F f b w      F B W f b w ...  B b B W w W
    """
    down, up, pieces = at.stage, at.stages - at.stage, at.microbatches
    warm_up = "F" * (2 * up - 1) + "fF" * down + "fbw" * up
    steady = "FBWfbw" * (max(pieces, 2 * at.stages - 1) - at.stages)
    cool_down = "Bb" * down + "BW" * up + "w" * down + "W" * down
    done: Counter[str] = Counter()
    for letter in warm_up + steady + cool_down:
        if done[letter] < pieces and (chunk := int(letter.islower())) < at.chunks:
            yield Action(_WORK[letter.lower()], p, done[letter], chunk)
        done[letter] += 1


zero_bubble_v = Schedule.flushed(_passes, _down_and_back)
