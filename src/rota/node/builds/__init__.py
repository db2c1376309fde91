"""An image build, which is the first process of a run.

main.py     the steps of a build
buildah.py  runs Buildah as the build's owner, in a user namespace
daemon.py   copies images out of the container daemon, and into it

The first process keeps the supervisor's rights, since only those reach the daemon. It runs nothing of the Dockerfile's,
and opens the build's files only as their owner. The daemon trusts the result no more than an image that it has pulled.
"""
