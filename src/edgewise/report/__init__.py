"""What people look at: progress, scores, plots and pages. It imports nothing from `tasks`."""
