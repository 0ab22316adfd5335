"""The detection methods. Each is fitted on the fit part, and then gives every image one score."""
