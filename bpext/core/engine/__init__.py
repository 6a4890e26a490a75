"""The backward pass: intercept, plan, walk, deliver and report."""
