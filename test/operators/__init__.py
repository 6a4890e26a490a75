"""Tests of bpext.operators."""
