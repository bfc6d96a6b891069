"""What a goal is. Each kind of task scores predicted trajectories, and says when it is met."""
