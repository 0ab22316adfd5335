"""Figures, for the report and for MLflow. Draw and save them inside `style.styled()`."""
