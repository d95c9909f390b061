"""Scoring tables of cases in the workers of a data engine, such as Ray Data."""

from torchbp.scoring.scorer import BatchScorer

__all__ = ["BatchScorer"]
