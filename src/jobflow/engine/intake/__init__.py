"""Where items come from: pollers and schedules."""
