"""What the server's flags set, and the limits that no flag changes."""

from dataclasses import dataclass

from selfspec.options import Options

MOST_BODY_BYTES = 4 << 20
MOST_NESTING = 64
MOST_FIELDS = 256  # Of an object that the API defines. Each unknown one makes an error.
MOST_CHOICES = 128  # Of one request: its prompts times n.
MOST_STOPS, LONGEST_STOP = 16, 256
MOST_SCHEMA_BYTES = 128 << 10  # As JSON: for a schema, for a regex, and for all the tools together.
MOST_TOP_LOGPROBS = 20
PREFIX_GRAIN = 64  # Tokens. With a finer one, a client could guess a prompt a token at a time.
MAX_QUEUE = 128  # The default of --max-queue.
UNREAD_SECONDS = 60  # A client that reads nothing of its reply for this long is dropped.
SILENT_SECONDS = 5  # A stream with nothing to say sends a sign of life within twice this.
DRAIN_SECONDS = 300  # After SIGTERM, how long the replies under way may take.


@dataclass(frozen=True)
class ServerSettings:
    name: str  # Of the model, as clients give it.
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = ()
    capacity: int = Options.batch_size + MAX_QUEUE  # The most choices that are not yet sent.
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
