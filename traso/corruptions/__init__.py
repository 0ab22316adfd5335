"""The common corruptions of Hendrycks and Dietterich (2019), made on the fly."""
