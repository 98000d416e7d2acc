"""Converts the file options of a command to the arguments of `optuna_nrga.io`."""

import argparse

from optuna_nrga.io import Dialect


def make_dialect(args: argparse.Namespace) -> Dialect:
    return Dialect(separator=args.sep, has_header=args.header, encoding=args.encoding)
