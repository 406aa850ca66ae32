# The search for doctests would import the simulator, and so change torch for every other test.
collect_ignore = ["run.py", "simulator.py"]
