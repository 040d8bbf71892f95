from tools import launch
from tools.docs import TOOLS

launch("tools.docs", TOOLS)
