"""Exchanges as operations of a process group."""
