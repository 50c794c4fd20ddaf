"""Sends the local sandbox to a machine that has only Python.

The Ray and SWE-ReX executors are built on this package.

executor  passes jobs to a driver, the process that holds the back end's client
protocol  the messages between them, and the driver's end of the connection
archive   packs Evolve's code and the project
guest     the local executor, as it runs on the remote machine
"""
