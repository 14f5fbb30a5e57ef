"""The kinetic models. Each defines its components, its outcome and its checks of suitability."""
