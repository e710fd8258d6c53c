"""Bytes on disk: the safetensors format, folders of shards, and replacing a file. Nothing here knows of layers."""
