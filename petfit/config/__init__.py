"""What a user asks for, as immutable records: settings, input options and the request.

Every field declares once what it affects (`effects`). `petfit.io.settings` builds these records
from presets, settings files and options.
"""
