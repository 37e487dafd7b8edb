"""An action's way from its submission to its end."""
