"""The judge as tools and as a server: MCP, REST, the job queue, and the client of a remote one."""
