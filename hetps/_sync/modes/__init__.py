"""The sync modes. Each is one `SyncMode`, and `MODES` gives it its name."""

from hetps._sync.modes.base import SyncMode
from hetps._sync.modes.bsp import Bsp
from hetps._sync.modes.diloco import DiLoCo
from hetps._sync.modes.groups import PartialAllReduce
from hetps._sync.modes.stale import Asp, Ssp, Wsp

MODES: dict[str, SyncMode] = {
    "wsp": Wsp(),
    "ssp": Ssp(),
    "asp": Asp(),
    "bsp": Bsp(),
    "diloco": DiLoCo(),
    "groups": PartialAllReduce(),
}
DEFAULT_MODE, SYNCHRONOUS_MODE = "wsp", "bsp"
