from tools import launch
from tools.studies import TOOLS

launch("tools.studies", TOOLS)
