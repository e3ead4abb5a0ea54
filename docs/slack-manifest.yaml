display_information:
  name: Notebook agent
features:
  bot_user:
    display_name: notebook-agent
oauth_config:
  scopes:
    bot: [reactions:read, channels:history, groups:history, chat:write]
settings:
  socket_mode_enabled: true
  event_subscriptions:
    bot_events: [reaction_added]
