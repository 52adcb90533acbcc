"""transformers' codecs as generators."""

from lit_tasks.codec.networks.published.base import PublishedNetwork
from lit_tasks.codec.networks.published.dac import Dac
from lit_tasks.codec.networks.published.encodec import Encodec
from lit_tasks.codec.networks.published.mimi import Mimi

# By the `model_type` of their config.json.
KINDS: dict[str, type[PublishedNetwork]] = {"mimi": Mimi, "dac": Dac, "encodec": Encodec}
