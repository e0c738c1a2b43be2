"""A check at the end of a run for tensors that no round has reached, by comparing checksums."""

from __future__ import annotations

from hsgd.comm.handshake import Header, Operation
from hsgd.comm.ranks import RankCommunicator
from hsgd.engine.engine import Engine
from hsgd.optimizer import sharing, siblings
from hsgd.optimizer.watching import REMEDY
from hsgd.replica.payload import RULES
from hsgd.replica.rank import RankReplica
from hsgd.replica.several import parameters_of

_NAMED = 20


def leftovers(engine: Engine, comm: RankCommunicator) -> str | None:
    """Return a warning that names the tensors on which workers still differ, if there are any.

    Frozen parameters of the optimizer that turn out to differ are averaged now. All workers must
    call this together.
    """
    replica, header = engine.replicas, Header(Operation.COMPARING, engine.steps)
    assert isinstance(replica, RankReplica)
    enrolled, resting = set(replica.synced.enrolled), replica.synced.resting()
    known = siblings.wrapped_parameters(engine) - {id(p) for p in parameters_of(engine.inner)}
    known |= {id(parameter) for parameter in enrolled - set(resting.values())}
    known |= {id(buffer.tensor) for buffer in replica.buffers if buffer.rule in RULES}
    tensors = {n: t for n, t in replica.everything(passing=False).items() if id(t) not in known}
    names = sharing.differing(comm, header, tensors)
    differing = {tensors[name] for name in names}
    if woken := [at for at, parameter in resting.items() if parameter in differing]:
        replica.synced.wake(woken)
        engine.synchronize()
    if not (names := [name for name in names if tensors[name] not in enrolled]):
        return None
    more = f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
    late = " Those that the optimizer lists as frozen were averaged only now." * bool(woken)
    return (
        f"no round has reached {', '.join(names[:_NAMED])}{more}, on which the workers differ at "
        f"the end.{late} {REMEDY}"
    )
