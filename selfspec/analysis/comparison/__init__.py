"""How well models draft for themselves. `study.compare` is the way in."""
