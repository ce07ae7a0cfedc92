"""What 0.1.0 (commit fe0ebd3) left with its users still works: its client, and its files.

`record.sh` made the folder `0.1.0` from that commit, so these tests need no git history.
"""

from pathlib import Path

RELEASED = Path(__file__).with_name("0.1.0")
