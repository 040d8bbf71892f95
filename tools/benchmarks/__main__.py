from tools import launch
from tools.benchmarks import TOOLS

launch("tools.benchmarks", TOOLS)
