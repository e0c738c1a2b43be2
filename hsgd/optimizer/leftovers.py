"""The net under all that rounds do not reach: a comparison of digests at the end of a run."""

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
    """A warning that names the tensors on which workers differ, if any do. Collective."""
    replica, header = engine.replicas, Header(Operation.COMPARING, engine.steps)
    assert isinstance(replica, RankReplica)
    enrolled, resting = set(replica.synced.enrolled), replica.synced.resting()
    known = siblings.wrapped_parameters(engine) - {id(p) for p in parameters_of(engine.inner)}
    known |= {id(each) for each in enrolled - set(resting.values())}
    known |= {id(each.tensor) for each in replica.buffers if each.rule in RULES}
    tensors = {n: t for n, t in replica.everything(False).items() if id(t) not in known}
    names = sharing.differing(comm, header, tensors)
    odd = {tensors[name] for name in names}
    if woken := [at for at, each in resting.items() if each in odd]:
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
