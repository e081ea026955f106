"""Every trainer's adapter, by the name that `--target` and `--to` take."""

from autotune.trainers.adapter import Adapter
from autotune.trainers.bridge.adapter import Bridge
from autotune.trainers.builtin.adapter import Builtin
from autotune.trainers.megatron_lm.adapter import MegatronLm
from autotune.trainers.ms_swift.adapter import MsSwift
from autotune.trainers.nemo.bionemo import Bionemo
from autotune.trainers.nemo.nemo1 import Nemo1
from autotune.trainers.nemo.nemo2 import Nemo2

BUILTIN, DEFAULT = Builtin(), MegatronLm()
TARGETS: dict[str, Adapter] = {
    each.name: each for each in (DEFAULT, Bridge(), MsSwift(), Nemo2(), Nemo1(), Bionemo())
}
TRAINERS = TARGETS | {BUILTIN.name: BUILTIN}


def adapter_of(name: str | None) -> Adapter:
    """Returns the named trainer's adapter, or the default one for a name that is missing or unknown."""
    return TRAINERS.get((name or "").lower(), DEFAULT)
