"""The `plus` recipe. Code outside this package depends only on `plus.model.Plus`."""
