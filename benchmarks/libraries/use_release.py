"""An earlier fastops as a peer. FASTOPS_RELEASE names the folder that `pip install --target` has put it in."""

import os
import sys

sys.path.insert(0, os.environ["FASTOPS_RELEASE"])

from libraries import use_fastops  # noqa: E402

assert use_fastops.fo.__file__.startswith(os.path.abspath(sys.path[0])), "FASTOPS_RELEASE holds no fastops"
globals().update({name: kind for name, kind in vars(use_fastops).items() if not name.startswith("_")})
