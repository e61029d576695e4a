"""Records a training step without data, and replays it."""

from gpugraph.core.modes import state, switched
from gpugraph.core.tensor import wrap
from gpugraph.graph.executable import Plan
from gpugraph.graph.recorder import RecordingPlace


def state_of(model, optimizer):
    """The tensors that a step changes on the device. The optimizer must have stepped."""
    tables = [optimizer._slot_table(slot) for slot in optimizer._slots]
    return [*model.parameters(), *(x for table in tables for x in table.values())]


class Replayed:
    """`step`, which changes `tensors` and returns one tensor, for feeds like these."""

    def __init__(self, step, tensors, feeds):
        place, arrays = state.place, [x._data for x in tensors]
        recording = RecordingPlace(place._backend)
        for x in tensors:
            x._data, x._place = recording.given(x._shape, x._dtype), recording
        fed = [wrap(recording.given(x._shape, x._dtype), recording) for x in feeds]
        with switched(place=recording):
            outputs = [x._data for x in (step(*fed), *tensors)]
        for x, array in zip(tensors, arrays, strict=True):
            x._data, x._place = array, place
        self.tensors, self.plan = tensors, Plan(recording, outputs, place)
        self.kernels = {call.kernel for call in self.plan.arena.calls}

    def __call__(self, *feeds):
        result, *changed = self.plan.run([x._data for x in (*self.tensors, *feeds)])
        for x, new in zip(self.tensors, changed, strict=True):
            x._assign(new._data)
        return result
