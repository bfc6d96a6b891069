"""Predict, act, observe, update: verification, the ledger, updating and imagination."""
