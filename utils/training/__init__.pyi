from .matching import Targets as Targets, build_targets as build_targets
