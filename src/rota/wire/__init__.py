"""The shape of every API reply, as typed dicts, and the table of submit options. Standard library only.

Routes build these shapes, the CLI reads them, and the SDK's classes in `rota.client.values` are generated from them.
After changing one, run `python -m tests.client.generate_values`. The CLI imports the shapes only under
`TYPE_CHECKING`, so they cost its start-up nothing. `rota submit` loads this file, so it must import nothing.

Sizes are in bytes, durations in seconds and money in credits. A class's docstring appears in `/openapi.json`.
"""
