"""The cases of the topic `gaps`, with a module for each group. `case.py` says how to write one."""
