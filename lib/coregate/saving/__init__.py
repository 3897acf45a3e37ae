"""A classifier as files: a folder that `load` reads, a repository on the hub, a PEFT adapter."""
