"""First words of a user's message. Left to itself, a model asks much the same few questions."""

OPENINGS = (
    *("", "", "", "", "What", "What is the", "What are some", "Why", "How", "How do I", "How does", "Can you", "I"),
    *("I'm", "I need", "My", "Which", "Who", "Is it", "Please", "Explain", "Explain the difference between"),
    *("Describe", "Discuss", "Compare", "List", "Suggest", "Give me", "Provide", "Tell me about", "Help me", "Create"),
    *("Write a", "Write a short story", "Write a poem", "Write an email", "Write a persuasive", "Draft a", "Compose"),
    *("Rewrite this", "Edit the following", "Summarize", "Translate", "Plan a", "Design a", "Develop a", "Imagine"),
    *("You are a", "Act as a", "Pretend", "Suppose", "If", "There are", "Consider", "Given the following", "Read the"),
    *("Extract", "Classify", "Analyze", "Evaluate", "Identify", "Solve", "Find the", "Calculate", "Prove that", "A"),
    *("How many", "Let", "What is the probability", "Write a Python function", "Write a function", "Implement a"),
    *("Write a program", "Write a C++", "Write a JavaScript", "Write a SQL", "Fix the bug", "Return a JSON"),
    *("In physics,", "In biology,", "In chemistry,", "In economics,", "In history,", "In machine learning,"),
)
