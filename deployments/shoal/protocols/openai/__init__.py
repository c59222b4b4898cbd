"""OpenAI's routes, and the reranking route of Cohere and Jina."""
