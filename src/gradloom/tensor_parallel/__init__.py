"""Tensor and sequence parallelism.

`plan` decides how each parameter is cut, with no ranks: it takes the user's `styles`, or has `derive` find some among
the `guesses` and put them to a `trial`, and `resolved` works out the cuts. `apply` then has `install` give the model
the forwards of `layers` and `mixtures`. They call the autograd `functions` and `transfers`, which run the GEMMs and
collectives of `schedules` over one of the `links`.
"""
