"""What every other folder builds on: errors, layouts, shard geometry, atomic files, and shims over private APIs."""
