"""What Python 3.7, on which `ferry_core` also runs, lacks."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Protocol as Protocol
else:
    Protocol = object
