"""From requests to tokens. Start reading at `engine`."""
