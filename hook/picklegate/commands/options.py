"""FORWARD"""

from picklegate.commands.parser import Parser, access_from

add_base_policy = Parser.add_base_policy_option  # FORWARD
add_fetch = Parser.add_fetch_options
add_allow_missing = Parser.add_allow_missing_option
add_verbose = Parser.add_verbose_option
access = access_from
