"""Sends the local sandbox to a machine that has only Python. The Ray and SWE-ReX executors are made of this.

driven    the coordinator's executor: passes jobs to a driver, the process that holds the back end's client
driver    the driver's end of that conversation
relay     its messages, and the loop that answers them
archive   Evolve's code and the project, packed
order     what the far machine must know of the run
guest     the local executor, on the far machine
"""
